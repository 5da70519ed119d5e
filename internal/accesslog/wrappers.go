package accesslog

import (
	"errors"
	"strings"
)

// errPartial marks a piece of a line, which is read together with its last piece.
var errPartial = errors.New("is the start of a line whose end is missing")

// unwrapJSON returns the line in a record of Docker's json-file driver or of journalctl -o json.
func (p *lineReader) unwrapJSON(members object) (inner string, _ error) {
	const dockerPiece = 16 << 10
	message := members.get("MESSAGE", "log")
	text := message.Str
	switch {
	case message.IsArray(): // journalctl's form of a line with control characters
		var bytes []byte
		for _, number := range message.Array() {
			bytes = append(bytes, byte(number.Uint()))
		}
		text = string(bytes)
	case message.Raw == "null":
		return "", errors.New("has a message that journalctl left out as too long; add --all")
	}
	partial := members.get("CONTAINER_PARTIAL_MESSAGE").Str == "true" ||
		(members.get("stream").Exists() && len(text) >= dockerPiece && !strings.HasSuffix(text, "\n"))
	return p.joinPieces(text, partial)
}

// unwrapKubernetes returns the line in a record of a Kubernetes node's files, and any other line
// as it is. A record has a time, a stream, F for a final piece or P for a partial one, and the text.
func (p *lineReader) unwrapKubernetes(line string) (inner string, _ error) {
	if !startsWithTimestamp(line) {
		return line, nil
	}
	_, rest, _ := strings.Cut(line, " ")
	stream, rest, _ := strings.Cut(rest, " ")
	flag, text, _ := strings.Cut(rest, " ")
	if (stream != "stdout" && stream != "stderr") || (flag != "F" && flag != "P") {
		return line, nil
	}
	return p.joinPieces(text, flag == "P")
}

func startsWithTimestamp(text string) bool {
	return len(text) >= len("2006-01-02T15:04:05Z") && text[4] == '-' && text[10] == 'T'
}

func (p *lineReader) joinPieces(piece string, partial bool) (inner string, _ error) {
	if partial || p.partial != nil {
		if len(p.partial) <= MaxLine {
			p.partial = append(p.partial, piece...)
		}
		if partial {
			return "", errPartial
		}
		piece, p.joined, p.partial = string(p.partial), len(p.partial), nil
		if len(piece) > MaxLine {
			return "", errTooLong
		}
	}
	return nonEmpty(strings.TrimRight(piece, "\r\n"))
}

func nonEmpty(inner string) (string, error) {
	if inner == "" {
		return "", errNoRequest
	}
	return inner, nil
}

// cutPrefix takes off one thing that a collector of logs has put before a line.
func (p *lineReader) cutPrefix(line string) (inner string, _ error) {
	if trimmed := strings.TrimSpace(withoutColors(line)); trimmed != line {
		return nonEmpty(trimmed)
	}
	word, rest := cutWord(line)
	switch {
	case word == "--" && strings.HasSuffix(rest, "--"): // journalctl's own remarks
		return "", errNoRequest
	case startsWithTimestamp(word): // docker logs --timestamps
		return nonEmpty(rest)
	case strings.HasPrefix(word, "[pod/"): // kubectl logs --prefix
		return nonEmpty(rest)
	case rest == "|" || strings.HasPrefix(rest, "| "): // docker compose logs
		return nonEmpty(strings.TrimSpace(rest[1:]))
	}
	// In syslog and journalctl, a time and a host come first, then the program's name and a colon.
	if head, message, ok := strings.Cut(line, ": "); ok && strings.Contains(head, " ") && !strings.ContainsAny(head, `"{`) {
		return nonEmpty(message)
	}
	return "", errOtherFormat
}

// withoutColors removes a terminal's color codes.
func withoutColors(text string) string {
	if strings.IndexByte(text, '\x1b') < 0 {
		return text
	}
	var plain strings.Builder
	for text != "" {
		before, code, _ := strings.Cut(text, "\x1b[")
		plain.WriteString(before)
		text = strings.TrimPrefix(strings.TrimLeft(code, "0123456789;"), "m")
	}
	return plain.String()
}
