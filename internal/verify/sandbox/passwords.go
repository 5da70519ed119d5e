package sandbox

import (
	"crypto/sha1"
	"encoding/base64"
	"fmt"
	"os"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/textfile"
)

// Password is every user's password in both copies.
const Password = "verify-password"

// Users returns the names in a password file.
func Users(path string) (users []string, _ error) {
	text, err := textfile.Read(path)
	for entry := range strings.Lines(text) {
		if user, _, ok := strings.Cut(entry, ":"); ok && !strings.HasPrefix(user, "#") {
			users = append(users, user)
		}
	}
	return users, err
}

// PasswordFile returns a stand-in for a password file, in which each user has Password. If the
// real file cannot be read, the stand-in does not exist.
func (f *Folder) PasswordFile(path string) (string, error) {
	standIn := f.Path(fmt.Sprintf("passwords-%x", sha1.Sum([]byte(path))))
	users, unreadable := Users(path)
	if unreadable != nil {
		return standIn, nil
	}
	hash := sha1.Sum([]byte(Password))
	var text strings.Builder
	for _, user := range users {
		fmt.Fprintf(&text, "%s:{SHA}%s\n", user, base64.StdEncoding.EncodeToString(hash[:]))
	}
	return standIn, os.WriteFile(standIn, []byte(text.String()), 0o600)
}
