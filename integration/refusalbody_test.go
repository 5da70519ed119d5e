package integration

import "testing"

func TestARefusalSaysWhatItIs(t *testing.T) {
	const (
		plain   = " has=Content-Type:text/plain.*"
		tooMany = " 'body=^Too many requests. Please try again later.\\n$'" + plain
		line    = "limit_req zone=a rate=1r/h"
	)
	play(t, pasted, []scenario{
		{name: "a-limit", server: line + "\nheader Content-Type text/html", steps: "/" + tooMany + " => 200 503"},
		{name: "a-denial", server: "deny all", steps: "/ body=^Forbidden" + plain + " => 403"},
		{name: "a-transport", caddy: limitedProxy("{$BACKEND}", "", line), steps: "/" + tooMany + " => 200 503"},
		{name: "a-page-of-ones-own", server: line + "\nhandle_errors {\nrespond mine 503\n}", steps: "/ body=^mine$ => 200 503"},
	})
}
