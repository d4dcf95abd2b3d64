load("//bindings/python:testing.bzl", "allfold_py_test")

exports_files(["support.py"])

allfold_py_test(name = "arrays_test")

allfold_py_test(name = "collectives_test")

allfold_py_test(name = "communicator_test")

allfold_py_test(
    name = "coverage_test",
    data = ["//capi:allfold.h"],
)

allfold_py_test(name = "process_test")
