package pattern

import "unicode/utf8"

// nginx matches bytes, but both of our engines match characters. So each byte
// above ASCII, in the expression and in the text, is encoded as one private-use
// character. Like the byte, it has no case and is no letter, digit or space.
const privateUseBase = 0xE000

func encodeByte(b rune) rune {
	if b < utf8.RuneSelf {
		return b
	}
	return privateUseBase + b
}

func isASCII(s string) bool {
	for i := range len(s) {
		if s[i] >= utf8.RuneSelf {
			return false
		}
	}
	return true
}

// appendEncoded appends s with its bytes above ASCII encoded.
func appendEncoded(dst []byte, s string) []byte {
	for i := range len(s) {
		dst = utf8.AppendRune(dst, encodeByte(rune(s[i])))
	}
	return dst
}

// decodeBytes undoes appendEncoded.
func decodeBytes(s string) string {
	bytes := make([]byte, 0, len(s))
	for _, r := range s {
		bytes = append(bytes, byte(r&0xFF))
	}
	return string(bytes)
}

// Lower returns s with only its ASCII letters in lower case, which is how
// nginx ignores case.
func Lower(s string) string {
	for i := range len(s) {
		if lower(s[i]) != s[i] {
			return string(AppendLower(make([]byte, 0, len(s)), s))
		}
	}
	return s
}

// AppendLower appends Lower(s) to dst.
func AppendLower(dst []byte, s string) []byte {
	for i := range len(s) {
		dst = append(dst, lower(s[i]))
	}
	return dst
}

func lower(b byte) byte {
	if b-'A' <= 'Z'-'A' {
		return b + 'a' - 'A'
	}
	return b
}
