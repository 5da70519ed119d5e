// Package htpasswd checks passwords against the files that nginx's auth_basic_user_file reads.
package htpasswd

import (
	"crypto/subtle"
	"iter"
	"regexp"
	"strings"

	hashes "github.com/tg123/go-htpasswd"
)

// Accounts yields the name and the hash on each line of a file's text.
func Accounts(text string) iter.Seq2[string, string] {
	return func(yield func(name, hash string) bool) {
		for line := range strings.Lines(text) {
			name, rest, found := strings.Cut(strings.TrimRight(line, "\r\n"), ":")
			hash, _, _ := strings.Cut(rest, ":") // a comment may follow
			if found && !strings.HasPrefix(name, "#") && !yield(name, hash) {
				return
			}
		}
	}
}

// Accepts reports whether password is that of the first account with the user's name.
func Accepts(text, user, password string) bool {
	const longest = 1024 // SHA-crypt takes time that grows with the square of the length
	for name, hash := range Accounts(text) {
		if name == user {
			return len(password) <= longest && matches(hash, password)
		}
	}
	return false
}

// libraryHashes leaves out the library's plain text, which would take any hash for its own password.
var libraryHashes = []hashes.PasswdParser{hashes.AcceptMd5, hashes.AcceptSha, hashes.AcceptSsha, hashes.AcceptBcrypt, hashes.AcceptCryptSha}

// wholeSHACrypt keeps from the library the damaged hashes on which it panics.
var wholeSHACrypt = regexp.MustCompile(`^\$[56]\$(rounds=[1-9]\d{0,8}\$)?[^$=]*\$[./0-9A-Za-z]{43,86}$`)

func matches(hash, password string) bool {
	if (strings.HasPrefix(hash, "$5$") || strings.HasPrefix(hash, "$6$")) && !wholeSHACrypt.MatchString(hash) {
		return false
	}
	if plain, isPlain := strings.CutPrefix(hash, "{PLAIN}"); isPlain {
		return subtle.ConstantTimeCompare([]byte(plain), []byte(password)) == 1
	}
	if isDES(hash) {
		return subtle.ConstantTimeCompare([]byte(desCrypt(password, hash[:2])), []byte(hash)) == 1
	}
	for _, parse := range libraryHashes {
		if parsed, err := parse(hash); parsed != nil && err == nil {
			return parsed.MatchesPassword(password)
		}
	}
	return false
}

// IsUnsupported reports whether a hash is of a kind that the system's crypt may read and Accepts
// does not, such as yescrypt.
func IsUnsupported(hash string) bool {
	kind, _, _ := strings.Cut(strings.TrimPrefix(hash, "$"), "$")
	switch kind {
	case "1", "apr1", "2a", "2b", "2x", "2y", "5", "6":
		return false
	}
	return strings.HasPrefix(hash, "$") || strings.HasPrefix(hash, "_")
}
