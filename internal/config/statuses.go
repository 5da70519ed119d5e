package config

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Statuses is a list of HTTP statuses. In JSON each is a number, or a whole class such as "4xx".
type Statuses []int

// StatusesParam stores a list such as 401,403 or 4xx,503.
func StatusesParam(target *Statuses) func(string) error {
	return func(value string) error {
		for word := range strings.SplitSeq(value, ",") {
			if !target.add(word) {
				return fmt.Errorf("%q is not a list of statuses, such as 401,403 or 4xx", value)
			}
		}
		return nil
	}
}

// statusRange reads a number of up to three digits, or a class such as 4xx.
func statusRange(word string) (first, last int, ok bool) {
	width := 0
	if class, isClass := strings.CutSuffix(strings.ToLower(word), "xx"); isClass && len(class) == 1 {
		word, width = class+"00", 99
	}
	status, ok := Whole(word)
	return int(status), int(status) + width, ok && status <= 999
}

// add reports whether the word is a number of up to three digits, or a class from 2xx to 5xx.
func (s *Statuses) add(word string) bool {
	first, last, ok := statusRange(word)
	if !ok || first < last && (first < 200 || first > 500) {
		return false
	}
	for status := first; status <= last; status++ {
		*s = append(*s, status)
	}
	return true
}

func classOf(first int) Statuses {
	class := make(Statuses, 100)
	for i := range class {
		class[i] = first + i
	}
	return class
}

// MarshalJSON implements json.Marshaler.
func (s Statuses) MarshalJSON() ([]byte, error) {
	words := []Value{}
	for len(s) > 0 {
		if first := s[0]; len(s) >= 100 && first%100 == 0 && first >= 200 && first <= 500 && slices.Equal(s[:100], classOf(first)) {
			words, s = append(words, Value(strconv.Itoa(first/100)+"xx")), s[100:]
		} else {
			words, s = append(words, Value(strconv.Itoa(first))), s[1:]
		}
	}
	return json.Marshal(words)
}

// UnmarshalJSON implements json.Unmarshaler.
func (s *Statuses) UnmarshalJSON(data []byte) error {
	var words []Value
	if err := json.Unmarshal(data, &words); err != nil {
		return err
	}
	*s = nil
	for _, word := range words {
		if !s.add(string(word)) {
			return fmt.Errorf(`%q is not a status, such as 401, nor a class, such as "4xx"`, string(word))
		}
	}
	return nil
}
