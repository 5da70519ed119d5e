package config

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

func FuzzLongEntriesSurviveJSON(f *testing.F) {
	f.Add("192.0.2.0/24", "1")
	f.Add(`~*^/a{2} "b";\.c\`, "")
	f.Add("#it's\n", "${host}東京\\n")
	f.Fuzz(func(t *testing.T, key, value string) {
		if !utf8.ValidString(key) || !utf8.ValidString(value) || strings.Contains(key+value, "\x00") || len(key+value) > 1000 {
			t.Skip()
		}
		want := append(slices.Repeat(Entries{{"a", "b"}}, maxListedEntries), [2]string{key, value}, [2]string{value, key})
		data, err := json.Marshal(want)
		if err != nil || data[0] != '"' {
			t.Fatalf("not written as a string: %v", err)
		}
		var got Entries
		if err := json.Unmarshal(data, &got); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q %q came back changed: %v", key, value, err)
		}
	})
}

func TestMistakesInEntriesAsAString(t *testing.T) {
	for text, want := range map[string]string{
		`"a 1;b;"`:  `"b" has 1`,
		`"a 1 2;"`:  `"a 1 2" has 3`,
		`"a 1;b 2"`: `lacks its ";"`,
	} {
		if err := json.Unmarshal([]byte(text), new(Entries)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}
