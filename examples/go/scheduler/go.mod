module scheduler

go 1.23

require allfold v0.0.0

replace allfold => ../../../bindings/go
