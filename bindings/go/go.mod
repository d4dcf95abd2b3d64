module allfold

go 1.23
