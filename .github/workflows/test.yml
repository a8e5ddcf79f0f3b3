name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # a test may check out an earlier release
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test
      - run: make lint
        if: ${{ !cancelled() }} # even if a test failed
