package nginxroute

import (
	"io/fs"
	"net/http"
	"os"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

const (
	fileSystemVar     = "fs" // Caddy's own
	listingFileSystem = "nginx_listing"
)

// serveListing has file_server list a folder without the names that start with a dot, as nginx's
// autoindex does. The hide option would not do, since it also refuses /.well-known/.
func (req *request) serveListing(w http.ResponseWriter, next caddyhttp.Handler, root, path string) error {
	before := req.vars[fileSystemVar]
	req.vars[fileSystemVar] = listingFileSystem
	defer func() { req.vars[fileSystemVar] = before }() // an error page may follow
	return req.serveFile(w, next, root, path)
}

// withoutDotNames is the disk, but its folders do not list the names that start with a dot.
type withoutDotNames struct{}

func (withoutDotNames) Open(name string) (fs.File, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	return folderWithoutDotNames{file}, nil
}

type folderWithoutDotNames struct{ *os.File }

func (f folderWithoutDotNames) ReadDir(most int) ([]fs.DirEntry, error) {
	entries, err := f.File.ReadDir(most)
	return slices.DeleteFunc(entries, func(entry fs.DirEntry) bool { return strings.HasPrefix(entry.Name(), ".") }), err
}
