package engine

import (
	"regexp"
	"strings"
	"testing"
)

func FuzzFixedStartOfARegex(f *testing.F) {
	for expr, path := range map[string]string{
		`^/app/x`: "/app/x", `^/apps?/`: "/app/", `^/app|/b`: "/x/b", `^/a\.b*`: "/a.", `^/ab{0}`: "/a", `/app`: "/x/app",
		`^/a[(]|^/b`: "/b", `^/a(b|c)`: "/ac", `^/a\|b`: "/a|b", `^/a[])(]|b`: "b", `^/a\Q(\E|b`: "b", `^/a(?i)*`: "/",
	} {
		f.Add(expr, path)
	}
	f.Fuzz(func(t *testing.T, expr, path string) {
		start, _ := fixedStart(locationSpec{Modifier: "~", Pattern: expr})
		if regex, err := regexp.Compile(expr); err == nil && regex.MatchString(path) && !strings.HasPrefix(path, start) {
			t.Errorf("%q matches %q, which does not start with %q", expr, path, start)
		}
	})
}
