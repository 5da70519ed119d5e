package backend

import (
	"maps"
	"strings"
	"testing"
)

func TestDecodeParams(t *testing.T) {
	long := strings.Repeat("x", 200)
	got := decodeParams([]byte("\x01\x01Ab" + "\x01\x80\x00\x00\xc8L" + long + "\x01\x01Ac" + "\x01\x09Cshort"))
	if want := map[string]string{"A": "c", "L": long}; !maps.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func FuzzDecodeParams(f *testing.F) {
	f.Add([]byte("\x01\xff\xff\xff\xffA"))
	f.Fuzz(func(t *testing.T, data []byte) {
		for name, value := range decodeParams(data) {
			if !strings.Contains(string(data), name+value) {
				t.Errorf("%q=%q is not in the input", name, value)
			}
		}
	})
}
