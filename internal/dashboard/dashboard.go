// Package dashboard draws the operators' page. The page is whole as it is sent: its style and its
// one script, which only fetches the page again, stand in it, and its policy allows nothing else.
package dashboard

import (
	"bytes"
	"crypto/sha256"
	_ "embed" // for the page's parts
	"encoding/base64"
	"html/template"
	"net/http"
	"strings"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/status"
)

var (
	//go:embed page.html
	pageText string
	//go:embed page.css
	styleFile string
	//go:embed page.js
	scriptFile string

	// A browser drops the carriage returns that a checkout may have added before it takes a digest.
	style, script = strings.ReplaceAll(styleFile, "\r", ""), strings.ReplaceAll(scriptFile, "\r", "")
)

var page = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("page").Funcs(template.FuncMap{
		"style":   func() template.CSS { return template.CSS(style) },
		"script":  func() template.JS { return template.JS(script) },
		"someOf":  someOf,
		"number":  status.Number[int64],
		"count":   status.Number[uint64],
		"entries": status.Number[int],
		"bytes":   status.Bytes,
		"span":    status.Span,
	}).Parse(pageText))
})

// Render returns the page.
func Render(picture Picture) ([]byte, error) { return execute("page", newView(picture)) }

// RenderLookup returns a page with the answer to a lookup. The script takes the answer from it.
func RenderLookup(lookup Lookup) ([]byte, error) { return execute("lookup", newLookupView(lookup)) }

func execute(name string, data any) ([]byte, error) {
	var body bytes.Buffer
	err := page().ExecuteTemplate(&body, name, data)
	// Caddy's templates directive, if it stands around the page, would run a key such as {{env "X"}}.
	return bytes.ReplaceAll(body.Bytes(), []byte("{{"), []byte("&#123;&#123;")), err
}

var policy = sync.OnceValue(func() string {
	source := func(text string) string {
		digest := sha256.Sum256([]byte(text))
		return "'sha256-" + base64.StdEncoding.EncodeToString(digest[:]) + "'"
	}
	return "default-src 'none'; style-src " + source(style) + "; script-src " + source(script) +
		"; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
})

// SetHeaders sets the fields that go with the page.
func SetHeaders(header http.Header) {
	header.Set("Content-Type", "text/html; charset=utf-8")
	header.Set("Content-Security-Policy", policy())
	header.Set("Cache-Control", "no-store")
	header.Set("Referrer-Policy", "no-referrer")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("X-Robots-Tag", "noindex")
}
