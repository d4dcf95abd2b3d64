exports_files(["LICENSE"])

alias(
    name = "allfold",
    actual = "//capi:allfold",
    visibility = ["//visibility:public"],
)
