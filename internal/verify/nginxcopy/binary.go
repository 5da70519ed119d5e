package nginxcopy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// Binary is an installed nginx.
type Binary struct {
	// Prefix is where its relative roots start, and ConfDir where its stock files are.
	Prefix, ConfDir string

	path    string
	options string // what nginx -V prints
}

// FindBinary asks an nginx how it was built. With no name it looks for the machine's own.
func FindBinary(ctx context.Context, name string) (*Binary, error) {
	path, err := exec.LookPath(cmp.Or(name, "nginx"))
	if err != nil && name == "" {
		if path, err = exec.LookPath("/usr/sbin/nginx"); err != nil {
			return nil, errors.New("nginx is not on the PATH; name it with --nginx")
		}
	}
	if err != nil {
		return nil, fmt.Errorf("--nginx: %w", err)
	}
	output, err := exec.CommandContext(ctx, path, "-V").CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("%s -V: %w", path, err)
	}
	b := &Binary{path: absolute(path), options: string(output)}
	version := make([]int, 3)
	_, numbers, _ := strings.Cut(b.options, "/")
	if _, err := fmt.Sscanf(numbers, "%d.%d.%d", &version[0], &version[1], &version[2]); err != nil || !strings.Contains(b.options, "nginx version") {
		return nil, fmt.Errorf("%s is not nginx", path)
	}
	// An older one always opens the error log that it was built with.
	if slices.Compare(version, []int{1, 19, 5}) < 0 {
		return nil, fmt.Errorf("%s is older than 1.19.5, and cannot be kept from writing to its own logs; name a newer one with --nginx", path)
	}
	if !strings.Contains(b.options, "--with-http_realip_module") {
		return nil, fmt.Errorf("%s lacks the realip module, by which verify gives each request its client; name another with --nginx", path)
	}
	b.Prefix = cmp.Or(b.option("prefix"), "/usr/local/nginx")
	b.ConfDir = filepath.Dir(b.pathOption("conf-path", "conf/nginx.conf"))
	return b, nil
}

func (b *Binary) option(name string) string {
	if match := regexp.MustCompile(` --` + name + `=(\S+)`).FindStringSubmatch(b.options); match != nil {
		return match[1]
	}
	return ""
}

func (b *Binary) pathOption(name, otherwise string) string {
	path := cmp.Or(b.option(name), otherwise)
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(b.Prefix, path)
}

// findModule says whether a module is built in, or else returns its file if it is installed.
func (b *Binary) findModule(module string) (file string, builtIn bool) {
	source := strings.ReplaceAll(strings.TrimSuffix(module, "_filter"), "_", "[-_]")
	if regexp.MustCompile(`--add-module=\S*` + source).MatchString(b.options) {
		return "", true
	}
	file = filepath.Join(b.pathOption("modules-path", "modules"), "ngx_http_"+module+"_module.so")
	if _, err := os.Stat(file); err != nil {
		return "", false
	}
	return file, false
}

func absolute(path string) string {
	if whole, err := filepath.Abs(path); err == nil {
		return whole
	}
	return path
}
