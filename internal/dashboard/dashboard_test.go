package dashboard

import (
	"flag"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/testrig"
)

var screenshots = flag.String("screenshots", "", "a folder to save pictures of the page in")

func render(t *testing.T, picture Picture) string {
	t.Helper()
	body, err := Render(picture)
	if err != nil {
		t.Fatal(err)
	}
	return string(body)
}

func TestPageShowsThePicture(t *testing.T) {
	picture := samplePicture()
	picture.Server.Store.Up, picture.Server.Upstreams[0].Breaker = false, "open"
	body := render(t, picture)
	for _, want := range []string{
		"11,842 of 34,176 keys", "318 keys in the store", "203.0.113.66", "19,204", "9,412 of 10,000", "1h 41m left", "would be rejected",
		"The store does not answer", "The breaker of 192.0.2.10:443 is open", "breaker half-open", "2h 5m old", "14:30 to 14:31 UTC",
	} {
		if !strings.Contains(body, want) {
			t.Errorf("the page lacks %q", want)
		}
	}
	if strings.Contains(body, "ZgotmplZ") {
		t.Error("the template engine refused a value")
	}
	if body := render(t, Picture{Period: "day"}); !strings.Contains(body, "has no zones") {
		t.Error("an empty page does not say so")
	}
}

func TestChartStacksToScale(t *testing.T) {
	c := newChart([]status.Step{{}, {Counts: status.Counts{Passed: 1000, Limited: status.Limited{Delayed: 1, Rejected: 900}}}}, time.Minute)
	want := []layer{{"passed", "M11 50.0h8v50.0h-8z"}, {"delayed", "M11 49.2h8v0.8h-8z"}, {"rejected", "M11 4.2h8v45.0h-8z"}}
	if c.Top != "2k" || c.Middle != "1k" || len(c.Tips) != 1 || [3]layer(c.Layers) != [3]layer(want) {
		t.Errorf("got %+v", c)
	}
}

func TestAlertsSuggestNothingHarmful(t *testing.T) {
	refused := func(key string, count uint64) status.LimitedKey {
		return status.LimitedKey{Name: status.Name{Key: key}, Limited: status.Limited{Rejected: count}}
	}
	client := refused("192.0.2.1", 90)
	for _, c := range []struct {
		key    string
		recent Recent
		want   string
	}{
		{"$binary_remote_addr", Recent{Key: client}, "caddy limits ban z 192.0.2.1 1h"},
		{"$binary_remote_addr", Recent{Key: client, KeyShutOut: true}, ""},
		{"$binary_remote_addr", Recent{Key: refused("10.0.0.1", 100)}, ""}, // the proxy
		{"$binary_remote_addr", Recent{Key: refused("192.0.2.1", 3)}, "caddy limits top z"},
		{"$binary_remote_addr", Recent{Key: refused("192.0.2.1", 12)}, "caddy limits show z 192.0.2.1"},
		{"$server_name", Recent{Key: refused("example.com", 100), Client: client}, "caddy limits block 192.0.2.1 1h"},
		{"{http.request.host}$uri", Recent{Key: refused("example.com/", 100), Client: client}, "caddy limits block 192.0.2.1 1h"},
		{"all", Recent{Key: refused("all", 100)}, ""},
		{"$remote_user", Recent{Key: refused(`-a';$(b)\`, 100)}, `caddy limits ban -- z '-a'\'';$(b)'\\'' 1h`},
	} {
		c.recent.Rejected = 100
		z := Zone{Zone: status.Zone{Name: "z", Key: c.key}, Recent: c.recent}
		if got := refusalAlert(z, &status.UndeclaredProxy{Address: "10.0.0.1"}).Command; got != c.want {
			t.Errorf("%s, %s: got %q, want %q", c.key, c.recent.Key.Key, got, c.want)
		}
	}
}

// withLongNames is the sample with the widest things that a page may have to hold.
func withLongNames() Picture {
	picture, long := samplePicture(), strings.Repeat("W", 120)
	z := &picture.Zones[3]
	z.Name, z.Key, z.Evicted, z.Steps[0].Passed = long, long, 1e9, 9e11
	z.Top.Limited[0].Text, z.Top.Used.Keys[0].Text, z.Top.Banned.Keys[0].Text = long, long, long
	picture.Server.Upstreams[0] = status.Upstream{Address: long, Breaker: "open", Pauses: 3, LongestPauseSeconds: 30}
	picture.Server.Lists[0].File, z.Rules[0].Text, z.Recent.Key.Key = long, long, long
	return picture
}

// TestInABrowser also makes docs/dashboard.png, which is light.png of:
//
//	go test ./internal/dashboard -run Browser -screenshots FOLDER
func TestInABrowser(t *testing.T) {
	pages := map[string]string{"/": render(t, samplePicture()), "/long": render(t, withLongNames())}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		SetHeaders(w.Header())
		_, _ = w.Write([]byte(pages[r.URL.Path]))
	}))
	defer server.Close()
	browser := testrig.StartBrowser(t)
	for _, look := range []struct {
		name, path, background string
		screen                 testrig.Screen
	}{
		{"light", "/", "rgb(244, 246, 248)", testrig.Screen{Width: 1280}},
		{"dark", "/", "rgb(12, 17, 23)", testrig.Screen{Width: 1280, Dark: true}},
		{"tablet", "/", "rgb(244, 246, 248)", testrig.Screen{Width: 800}},
		{"phone", "/", "rgb(12, 17, 23)", testrig.Screen{Width: 375, Dark: true}},
		{"long", "/long", "rgb(244, 246, 248)", testrig.Screen{Width: 1280}},
		{"long-phone", "/long", "rgb(244, 246, 248)", testrig.Screen{Width: 320}},
	} {
		browser.Open(server.URL+look.path, look.screen)
		if got := browser.Eval("getComputedStyle(document.body).backgroundColor"); got != look.background {
			t.Errorf("%s: the background is %v", look.name, got)
		}
		if got := browser.Eval(`[...document.querySelectorAll("h1 svg, .mark")].filter(icon => icon.clientHeight > 30).length`); got != 0.0 {
			t.Errorf("%s: %v icons have lost their size", look.name, got)
		}
		if got := browser.Eval("document.documentElement.scrollWidth"); got != float64(look.screen.Width) {
			t.Errorf("%s: the page is %v wide on a screen of %d", look.name, got, look.screen.Width)
		}
		if got := browser.Eval(`[...document.querySelectorAll(".rows code")].filter(key => key.checkVisibility() && key.offsetWidth < 50).length`); got != 0.0 {
			t.Errorf("%s: %v keys have no room", look.name, got)
		}
		if *screenshots != "" {
			browser.Screenshot(filepath.Join(*screenshots, look.name+".png"))
		}
	}
	if complaints := browser.Complaints(); len(complaints) > 0 {
		t.Errorf("the browser complains: %q", complaints)
	}
}
