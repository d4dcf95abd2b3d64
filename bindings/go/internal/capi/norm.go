package capi

// Norm has the layout of allfold_norm, and holds no pointer that Go can see.
type Norm struct {
	Size            uintptr
	Weight          uintptr
	WeightDtype     int32
	WeightOffset    float32
	Epsilon         float32
	Quantization    int32
	QuantizedOutput uintptr
	Scales          uintptr
}
