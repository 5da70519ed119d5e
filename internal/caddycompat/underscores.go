package caddycompat

import (
	"errors"
	"reflect"
	"unsafe"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// KeepUnderscoreHeaders makes a server that is being provisioned keep every header whose name has
// an underscore. Caddy's own option must list them, and then drops their hyphenated twins.
func KeepUnderscoreHeaders(server *caddyhttp.Server) error {
	type prefixRule = struct{ allow, drop string }
	rules := reflect.ValueOf(server).Elem().FieldByName("underscorePrefixRules")
	if !rules.IsValid() || rules.Kind() != reflect.Slice || !sameFields(rules.Type().Elem(), reflect.TypeFor[prefixRule]()) {
		return unsupported(errors.New("headers with an underscore cannot be let in"))
	}
	if len(server.ExpectedUnderscoreHeaders) == 0 {
		server.ExpectedUnderscoreHeaders = []string{"*"} // Caddy reads the rules only if this is not empty
	}
	list := (*[]prefixRule)(unsafe.Pointer(rules.UnsafeAddr()))
	*list = []prefixRule{{allow: "", drop: " "}} // every name starts with the first, and none with the second
	return nil
}

func sameFields(a, b reflect.Type) bool {
	if a.Kind() != reflect.Struct || a.NumField() != b.NumField() {
		return false
	}
	for i := range a.NumField() {
		if a.Field(i).Name != b.Field(i).Name || a.Field(i).Type != b.Field(i).Type {
			return false
		}
	}
	return true
}
