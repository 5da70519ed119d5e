package config

import (
	"encoding/json"
	"slices"
	"testing"
)

func TestStatusClasses(t *testing.T) {
	var statuses Statuses
	if err := StatusesParam(&statuses)("302,4XX,503"); err != nil {
		t.Fatal(err)
	}
	for status, want := range map[int]bool{302: true, 399: false, 400: true, 499: true, 500: false, 503: true} {
		if slices.Contains(statuses, status) != want {
			t.Errorf("%d is not listed as it should be", status)
		}
	}
	if text, _ := json.Marshal(statuses); string(text) != `[302,"4xx",503]` {
		t.Errorf("got %s", text)
	}
}

func FuzzStatuses(f *testing.F) {
	for _, seed := range []string{"401,403", "4xx,5xx", "6xx", "40x", "xx", ",", "400,4xx"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		var read, again Statuses
		if StatusesParam(&read)(value) != nil {
			return
		}
		text, err := json.Marshal(read)
		if err == nil {
			err = json.Unmarshal(text, &again)
		}
		if err != nil || !slices.Equal(read, again) {
			t.Errorf("%q became %s and then %v (%v)", value, text, again, err)
		}
	})
}
