module qwenonnx

go 1.23
