package qwenonnx

import (
	"reflect"
	"strings"
)

// ErrUnordered is returned for a schema whose properties are in a map, which would sort them.
var ErrUnordered error = &Error{BadRequest,
	"the model writes a schema's properties in their order, which a map loses; give them as a struct or json.RawMessage"}

// losesOrder looks where the order binds the answer: in json_schema, and in a strict tool.
func losesOrder(value reflect.Value, isBound bool) bool {
	value = inside(value)
	if kind := value.Kind(); (kind == reflect.Slice || kind == reflect.Array) && value.Type().Elem().Kind() != reflect.Uint8 {
		for index := range value.Len() {
			if losesOrder(value.Index(index), isBound) {
				return true
			}
		}
	}
	fields := fieldsOf(value)
	isBound = isBound || (fields["strict"].Kind() == reflect.Bool && fields["strict"].Bool())
	for name, field := range fields {
		if isBound && name == "properties" && field.Kind() == reflect.Map && field.Len() > 1 {
			return true
		}
		if losesOrder(field, isBound || name == "json_schema") {
			return true
		}
	}
	return false
}

// fieldsOf gives those of a map or a struct, by their names in JSON.
func fieldsOf(value reflect.Value) map[string]reflect.Value {
	fields := map[string]reflect.Value{}
	switch value.Kind() {
	case reflect.Map:
		for _, key := range value.MapKeys() {
			fields[key.String()] = inside(value.MapIndex(key))
		}
	case reflect.Struct:
		for index := range value.NumField() {
			field := value.Type().Field(index)
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" && name != "-" {
				fields[name] = inside(value.Field(index))
			}
		}
	}
	return fields
}

func inside(value reflect.Value) reflect.Value {
	for value.Kind() == reflect.Interface || value.Kind() == reflect.Pointer {
		value = value.Elem()
	}
	return value
}
