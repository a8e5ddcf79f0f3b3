"""Released members of TrainerSettings that the project itself no longer uses."""

from utils.types import Built


class OldTrainerSettings:
    @property
    def micro_limits(self: Built) -> tuple[int | None, int | None]:
        return self.micro_limits_on("cpu")
