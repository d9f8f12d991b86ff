"""The backend-ops runner and the fuzzer. They ship, so that users can check their own GPU."""
