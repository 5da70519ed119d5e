package variables

import "strings"

// EachListedSource calls each with the values of the text from that are listed by the first map on
// the way from it to text. See Derive.
func (s *Set) EachListedSource(text, from string, each func(string)) {
	t := s.mapNamedBy(text)
	if t == nil {
		return
	}
	if !strings.EqualFold(ExpandShorthands(t.config.Source), from) {
		s.EachListedSource(t.config.Source, from, each)
		return
	}
	for _, entry := range t.config.Entries {
		each(entry[0])
	}
	for _, file := range t.files {
		for key := range file.Current().Keys() {
			each(key)
		}
	}
}
