package pathregex

import "testing"

func TestQuestionsAboutRegexes(t *testing.T) {
	for expr, want := range map[string]struct{ noticesIndex, matchesFolder bool }{
		`\.php$`:               {false, false},
		`\.(css|html)$`:        {true, false},
		`/\.(?!well-known)`:    {false, true},
		`^/api/.*`:             {false, true},
		`^/a/(x|index\.html)$`: {true, false},
		`/$`:                   {true, true},
		`dex`:                  {true, true},
		`^/(?!x$)a`:            {true, true}, // not understood
	} {
		if got := MayNoticeFile(expr, false, "index.html"); got != want.noticesIndex {
			t.Errorf("MayNoticeFile(%s) = %v", expr, got)
		}
		if got := MayMatchFolder(expr, false); got != want.matchesFolder {
			t.Errorf("MayMatchFolder(%s) = %v", expr, got)
		}
	}
}
