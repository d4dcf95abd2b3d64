# tests/packages builds and runs it, with the commands of docs/c.md.
exports_files(["all_reduce.rs"])
