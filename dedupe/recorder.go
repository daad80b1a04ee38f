package dedupe

import (
	"bufio"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
)

// A recorder copies a handler's response, and buffers it until sendBuffered. One that is flushed, or is not to be
// kept, goes out as it is written.
type recorder struct {
	client http.ResponseWriter
	// outer has the headers that were set before the handler ran, and header those at its WriteHeader.
	outer, header http.Header
	status        int // 0 until the handler has set one
	body          []byte
	limit         int

	isReplayed  bool // duplicates receive the response
	isRecording bool // body contains everything that was written
	isSent      bool // the client has received everything that was written

	// onLateWrite, if set, is called for the status and for each write. The middleware has returned by then.
	onLateWrite func(isBody bool)
}

func newRecorder(client http.ResponseWriter, isReplayed bool, limit int) *recorder {
	return &recorder{client: client, outer: maps.Clone(client.Header()), limit: limit, isReplayed: isReplayed, isRecording: isReplayed}
}

func (r *recorder) Header() http.Header { return r.client.Header() }

func (r *recorder) WriteHeader(status int) {
	final := status >= http.StatusOK && status <= 999 || status == http.StatusSwitchingProtocols
	if final {
		r.setStatus(status)
		r.reportLateWrite(false)
	} else if r.status == 0 {
		r.client.WriteHeader(status) // informational, or invalid, which net/http reports
	}
}

func (r *recorder) setStatus(status int) {
	if r.status == 0 {
		r.status, r.header = status, maps.Clone(r.client.Header())
	}
}

func (r *recorder) Write(data []byte) (int, error) {
	defer r.reportLateWrite(true)
	r.setStatus(http.StatusOK)
	if !r.isRecording || len(r.body)+len(data) > r.limit {
		r.sendBuffered()
		r.isRecording, r.body = false, nil
		return r.client.Write(data)
	}
	r.body = append(r.body, data...)
	if r.isSent {
		_, _ = r.client.Write(data) // the handler must finish, for the retry of a disconnected client
	}
	return len(data), nil
}

func (r *recorder) reportLateWrite(isBody bool) {
	if r.onLateWrite != nil {
		r.onLateWrite(isBody)
		r.sendBuffered()
	}
}

// sendBuffered writes the buffered response to the client.
func (r *recorder) sendBuffered() {
	if r.isSent {
		return
	}
	r.isSent = true
	// What the handler set after its WriteHeader can only be a trailer.
	live := r.client.Header()
	var late http.Header
	if !maps.EqualFunc(live, r.header, slices.Equal) {
		late = maps.Clone(live)
		clear(live)
		maps.Copy(live, r.header)
	}
	r.client.WriteHeader(r.status)
	if len(r.body) > 0 {
		_, _ = r.client.Write(r.body) // a disconnected client can retry
	}
	maps.Copy(live, late)
}

// Flush implements http.Flusher.
func (r *recorder) Flush() { _ = r.FlushError() }

// FlushError serves http.ResponseController.
func (r *recorder) FlushError() error {
	r.setStatus(http.StatusOK)
	r.sendBuffered()
	if err := http.NewResponseController(r.client).Flush(); !r.isRecording {
		return err
	}
	return nil
}

// Hijack implements http.Hijacker. The request then counts as carried out, with a response that is not kept.
func (r *recorder) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	if r.status != 0 {
		r.sendBuffered()
	}
	conn, buffers, err := http.NewResponseController(r.client).Hijack()
	if err == nil {
		r.setStatus(http.StatusSwitchingProtocols)
		r.isSent, r.isRecording = true, false
	}
	return conn, buffers, err
}

// Unwrap lets http.ResponseController set deadlines.
func (r *recorder) Unwrap() http.ResponseWriter { return r.client }

// encodeResponse returns the stored form of the response.
func (r *recorder) encodeResponse(isTruncated bool) []byte {
	if !r.isReplayed {
		return nil
	}
	hasBody := r.status != http.StatusNoContent && r.status != http.StatusNotModified
	if contentLength, err := strconv.Atoi(r.header.Get("Content-Length")); err == nil && hasBody && contentLength > len(r.body) {
		isTruncated = true
	}
	if r.isRecording && !isTruncated && r.status >= http.StatusOK {
		whole := response{status: r.status, edits: diffHeaders(r.outer, r.header), body: r.body}
		if stored := whole.encode(); len(stored) <= r.limit {
			return stored
		}
	}
	// Location still tells the client what it has made.
	summary := response{status: r.status, partial: true}
	if location := r.header.Get("Location"); location != r.outer.Get("Location") && len(location) < r.limit/2 {
		summary.edits = []edit{{setHeader, "Location", location}}
	}
	return summary.encode()
}
