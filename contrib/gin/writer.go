package sluicegin

import (
	"bufio"
	"net"
	"net/http"

	"github.com/gin-gonic/gin"
)

// unwrittenSize is Gin's Size of a response whose header has not been written.
const unwrittenSize = -1

// responseWriter is a gin.ResponseWriter that writes to target, a middleware's wrapper of the embedded writer.
// As in Gin, the status can change until the first write.
type responseWriter struct {
	gin.ResponseWriter
	target       http.ResponseWriter
	status, size int
}

func (w *responseWriter) Header() http.Header         { return w.target.Header() }
func (w *responseWriter) Status() int                 { return w.status }
func (w *responseWriter) Size() int                   { return w.size }
func (w *responseWriter) Written() bool               { return w.size != unwrittenSize }
func (w *responseWriter) Unwrap() http.ResponseWriter { return w.target }

func (w *responseWriter) WriteHeader(status int) {
	if status > 0 && !w.Written() {
		w.status = status
	}
}

func (w *responseWriter) WriteHeaderNow() {
	if !w.Written() {
		w.size = 0
		w.target.WriteHeader(w.status)
	}
}

func (w *responseWriter) Write(data []byte) (int, error) {
	w.WriteHeaderNow()
	byteCount, err := w.target.Write(data)
	w.size += byteCount
	return byteCount, err
}

func (w *responseWriter) WriteString(text string) (int, error) { return w.Write([]byte(text)) }

func (w *responseWriter) Flush() {
	w.WriteHeaderNow()
	_ = http.NewResponseController(w.target).Flush() // http.Flusher has no error
}

func (w *responseWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.size = max(w.size, 0)
	return http.NewResponseController(w.target).Hijack()
}
