"""A folder for each kind of task. A config can name any class or function that is defined in one."""
