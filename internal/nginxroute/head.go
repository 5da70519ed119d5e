package nginxroute

import (
	"net/http"
	"strings"
)

// headerBuffers bounds a request's line and headers: each must fit one buffer, and all must fit all.
type headerBuffers struct{ count, size int64 }

var (
	largeHeaderBuffers = define("large_client_header_buffers", 2, 2, headerBuffers{4, 8 << 10}, func(c *compiler, _ headerBuffers, args []string) headerBuffers {
		return headerBuffers{min(c.size(args[0]), 1<<20), min(c.size(args[1]), 1<<40)}
	})
	// underscoresInHeaders holds for all sites on the port, since Caddy drops those headers before any route.
	underscoresInHeaders = defineFlag("underscores_in_headers", false)
	firstHeaderBuffer    = defineValue("client_header_buffer_size", 1<<10, (*compiler).size)
)

// checkHead returns the status with which nginx would refuse the request's line or headers, or 0.
func (req *request) checkHead() int {
	r := req.http
	buffers, first := largeHeaderBuffers.of(req), firstHeaderBuffer.of(req)
	line, longest, total := headSize(r)
	switch {
	case r.URL.Path == "*" || climbsAboveRoot(r.URL.Path) || strings.Contains(r.URL.Path, "\x00"): // app.Of has the rest checked
		return http.StatusBadRequest
	case r.Method == http.MethodTrace || r.Method == http.MethodConnect && !isWebSocketOverConnect(r):
		return http.StatusMethodNotAllowed
	case line > max(buffers.size, first):
		return http.StatusRequestURITooLong
	case longest > max(buffers.size, first) || total > first+buffers.count*buffers.size:
		return http.StatusBadRequest
	}
	return 0
}

// headSize measures a request as HTTP/1 writes it: its first line, its longest header, and all.
func headSize(r *http.Request) (line, longest, total int64) {
	const lineEnd = len("\r\n")
	line = int64(len(r.Method) + len(r.RequestURI) + len(r.Proto) + len("  ") + lineEnd)
	total = line + int64(len("Host: ")+len(r.Host)+2*lineEnd)
	for name, values := range r.Header {
		for _, value := range values {
			size := int64(len(name) + len(": ") + len(value) + lineEnd)
			total += size
			if name != "Cookie" || r.ProtoMajor == 1 { // Go has joined the cookies of later protocols
				longest = max(longest, size)
			}
		}
	}
	return line, longest, total
}

func isWebSocketOverConnect(r *http.Request) bool {
	return r.Method == http.MethodConnect && (r.Header.Get(":protocol") == "websocket" || r.Proto == "websocket")
}
