package store

import (
	"crypto/sha1"
	"embed"
	"encoding/hex"
	"io/fs"
)

//go:embed lua
var luaFiles embed.FS

// script is Lua, and the name by which a store that has seen it knows it.
type script struct{ source, sha string }

func newScript(source string) script {
	digest := sha1.Sum([]byte(source))
	return script{source, hex.EncodeToString(digest[:])}
}

func luaSource() string {
	var source []byte
	names, _ := fs.Glob(luaFiles, "lua/*.lua") // embedded files are always readable
	for _, name := range names {
		text, _ := luaFiles.ReadFile(name)
		source = append(source, text...)
	}
	return string(source)
}
