package cli

import (
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/caddylimits/caddy-limits/internal/app"
)

func TestWarningsFollowTheResult(t *testing.T) {
	const lowBits = "allow: low address bits of 192.0.2.1/24 are meaningless"
	t.Chdir(writeFiles(t, map[string]string{
		"nginx.conf": "server { allow 192.0.2.1/24; deny all; }",
		"Caddyfile":  ":80 {\nallow 192.0.2.1/24\n}\n",
		"broken":     ":80 {\nallow 192.0.2.1/24\ndeny nobody\n}\n",
	}))
	t.Setenv("XDG_DATA_HOME", t.TempDir())
	for name, c := range map[string]struct {
		cmd         *cobra.Command
		args, first string
		warnings    []string
	}{
		"migrate": {migrateCommand(), "nginx.conf", "The Caddyfile is ready", []string{lowBits}},
		"explain": {explainCommand(), "/", "", []string{"Caddyfile:2: " + lowBits, "Caddyfile:2: allow: keeps nobody out", "Caddyfile:2: Caddyfile input is not formatted"}},
		"failure": {explainCommand(), "-c broken -a caddyfile /", "", []string{"broken:2: " + lowBits}},
	} {
		t.Run(name, func(t *testing.T) {
			app.ThisProcess = app.NewProcess()
			var stderr strings.Builder
			cmd := withPlainWarnings(c.cmd)
			cmd.SetOut(new(strings.Builder))
			cmd.SetErr(&stderr)
			cmd.SetArgs(strings.Fields(c.args))
			if err := cmd.Execute(); (err != nil) != (name == "failure") {
				t.Fatal(err)
			}
			before, after, _ := strings.Cut(stderr.String(), "Warnings from loading the config:\n")
			if !strings.HasPrefix(before, c.first) {
				t.Errorf("it does not start with %q:\n%s", c.first, &stderr)
			}
			for _, want := range c.warnings {
				if strings.Count(after, want) != 1 {
					t.Errorf("%q is not there once:\n%s", want, &stderr)
				}
			}
		})
	}
}
