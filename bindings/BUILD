exports_files(
    ["allfold.i"],
    visibility = [":__subpackages__"],
)
