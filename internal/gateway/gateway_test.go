package gateway

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
)

func records(t testing.TB, kindsAndContents ...any) []byte {
	var stream bytes.Buffer
	for i := 0; i < len(kindsAndContents); i += 2 {
		if err := writeRecord(&stream, byte(kindsAndContents[i].(int)), []byte(kindsAndContents[i+1].(string))); err != nil {
			t.Fatal(err)
		}
	}
	return stream.Bytes()
}

func receive(p Protocol, stream []byte) (response *http.Response, body string, complaints []string, err error) {
	from := p.receive(bufio.NewReader(bytes.NewReader(stream)), func(message string) { complaints = append(complaints, message) })
	if response, err = readResponse(from, &http.Request{Method: http.MethodGet}, io.NopCloser(nil)); err != nil {
		return nil, "", complaints, err
	}
	content, err := io.ReadAll(response.Body)
	return response, string(content), complaints, err
}

func TestAResponseIsReadFromAmongItsRecords(t *testing.T) {
	response, body, complaints, err := receive(FastCGI, records(t,
		stdoutRecord, "Locat", stderrRecord, "a warning\n", stdoutRecord, "ion: /a\r\n\r\none ", stdoutRecord, "two", stdoutRecord, "", endRequest, "12345678"))
	if err != nil || response.StatusCode != http.StatusFound || body != "one two" || strings.Join(complaints, "|") != "a warning" {
		t.Errorf("got %+v, %q, %q, %v", response, body, complaints, err)
	}
}

func TestOutputThatIsCutShortIsAnError(t *testing.T) {
	const halfOfEight = "Content-Length: 8\r\n\r\nhalf"
	for _, c := range []struct {
		Protocol
		stream []byte
	}{
		{FastCGI, records(t, stdoutRecord, "Status: 200\r\n\r\nhalf")},
		{FastCGI, records(t, stdoutRecord, halfOfEight, endRequest, "12345678")},
		{UWSGI, []byte(halfOfEight)},
		{SCGI, []byte(halfOfEight)},
	} {
		if _, body, _, err := receive(c.Protocol, c.stream); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("%T, %q: got %q, %v", c.Protocol, c.stream, body, err)
		}
	}
}

func TestABodyEndsAtItsStatedLength(t *testing.T) {
	if _, body, _, err := receive(UWSGI, []byte("Content-Length: 4\r\n\r\nhalf and more")); body != "half" || err != nil {
		t.Errorf("got %q, %v", body, err)
	}
}

func TestParametersThatCannotBeFramedAreRefused(t *testing.T) {
	long := strings.Repeat("x", 1<<16)
	for p, value := range map[Protocol]string{FastCGI: long, UWSGI: long, SCGI: "a\x00REMOTE_USER\x00root"} {
		var sent bytes.Buffer
		if err := p.send(&sent, []Param{{"NAME", value}}, http.NoBody, 0); err == nil || sent.Len() > 0 {
			t.Errorf("%T sent %d bytes: %v", p, sent.Len(), err)
		}
	}
}

func FuzzResponse(f *testing.F) {
	f.Add(records(f, stdoutRecord, "Status: 404 None\r\nContent-Length: 1\r\n\r\nab", endRequest, ""))
	f.Add([]byte("HTTP/1.1 200 OK\r\n\r\nbody"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		for _, p := range []Protocol{FastCGI, UWSGI} {
			if response, body, _, _ := receive(p, stream); response != nil && (response.StatusCode < 200 || len(body) > len(stream)) {
				t.Errorf("%T: status %d, %d bytes", p, response.StatusCode, len(body))
			}
		}
	})
}
