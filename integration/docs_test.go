package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/geoip2/geoip2test"
	"github.com/caddylimits/caddy-limits/internal/testrig"
)

var caddyfileBlock = regexp.MustCompile("(?ms)^[ \t]*```caddyfile\r?\n(.*?)^[ \t]*```")

// TestDocumentedCaddyfilesLoad validates every Caddyfile in the docs. It starts
// none, since they name public sites.
func TestDocumentedCaddyfilesLoad(t *testing.T) {
	t.Parallel()
	root := testrig.Root(t)
	read := func(path string) string {
		text, err := os.ReadFile(path)
		must(t, err)
		return string(text)
	}
	caddyfiles := map[string]string{"testdata/Caddyfile": read(filepath.Join(root, "testdata", "Caddyfile"))}
	for _, pattern := range []string{"*.md", "docs/*.md"} {
		pages, err := filepath.Glob(filepath.Join("..", pattern))
		must(t, err)
		for _, page := range pages {
			text := read(page)
			for _, at := range caddyfileBlock.FindAllStringSubmatchIndex(text, -1) {
				line := 1 + strings.Count(text[:at[0]], "\n")
				caddyfiles[fmt.Sprint(filepath.Base(page), ":", line)] = text[at[2]:at[3]]
			}
		}
	}
	if len(caddyfiles) < 2 {
		t.Fatal("found no Caddyfile in the docs")
	}
	for place, text := range caddyfiles {
		t.Run(place, func(t *testing.T) {
			t.Parallel()
			must(t, testrig.NewCaddy(t, withSideFiles(t, text)).Run("validate", "--config", "Caddyfile").Err)
		})
	}
}

var (
	systemPath   = regexp.MustCompile(`([\s=])/(etc|var|srv|run|opt|usr)/`)
	tlsFiles     = regexp.MustCompile(`(?m)^(\s*tls) +\S+\.(pem|crt) +\S+`)
	includedFile = regexp.MustCompile(`(?m)^\s*(?:include +([^\s;]+)|import +([^\s;]*[./][^\s;]*))`)
	databaseFile = regexp.MustCompile(`\bgeoip2 +(\S+)`)
	listFile     = regexp.MustCompile(`\bfile=([^\s;]+)`)
	tableFile    = regexp.MustCompile(`(?m)^\s*file=([^\s;]+)`)
	envVariable  = regexp.MustCompile(`\{(?:\$|env\.)(\w+)\}`)
)

// withSideFiles supplies the files and environment variables that a Caddyfile
// names, and moves its system paths into the test's folder.
func withSideFiles(t *testing.T, text string) testrig.Config {
	config := testrig.Config{Files: files{}}
	for _, match := range envVariable.FindAllStringSubmatch(text, -1) {
		config.Env = append(config.Env, match[1]+"=a-value-from-the-environment-0123456789")
	}
	name := func(path string) string { return strings.ReplaceAll(strings.TrimPrefix(path, "/"), "*", "any") }
	for _, match := range includedFile.FindAllStringSubmatch(text, -1) {
		config.Files[name(match[1]+match[2])] = "# Any context takes a comment.\n"
	}
	for _, match := range databaseFile.FindAllStringSubmatch(text, -1) {
		config.Files[name(match[1])] = geoip2test.Database(t, 6, nil)
	}
	for _, match := range listFile.FindAllStringSubmatch(text, -1) {
		config.Files[name(match[1])] = "192.0.2.1\n"
	}
	for _, match := range tableFile.FindAllStringSubmatch(text, -1) {
		config.Files[name(match[1])] = "key,1\n"
	}
	config.Text = systemPath.ReplaceAllString(tlsFiles.ReplaceAllString(text, "$1 {$$TLS}"), "$1{$$DIR}/$2/")
	return config
}
