package sluicefiber

import (
	"bufio"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/gofiber/fiber/v3"
	"github.com/gofiber/fiber/v3/middleware/adaptor"

	"github.com/sluice/sluice/internal/adapter"
)

// convertRequest returns the request of c, with c.Context() as its context.
func convertRequest(c fiber.Ctx) (*http.Request, error) {
	request, err := adaptor.ConvertRequest(c, true)
	if err != nil {
		return nil, err
	}
	cloneStrings(request)
	// fasthttp rebuilds a multipart body in map order, so a duplicate guard has to compare the parsed form.
	if c.IsMultipart() {
		if form, err := c.MultipartForm(); err == nil {
			request.MultipartForm, request.PostForm = form, form.Value
		}
	}
	var routePattern string
	if route := c.Endpoint(); route != nil {
		routePattern = route.Path
	}
	return adapter.PrepareRequest(request.WithContext(c.Context()), routePattern, c), nil
}

// cloneStrings detaches r from buffers that fasthttp reuses, because a subject can be retained after its request.
func cloneStrings(r *http.Request) {
	for _, text := range []*string{&r.Method, &r.Host, &r.RequestURI, &r.URL.Host, &r.URL.Path, &r.URL.RawPath, &r.URL.RawQuery} {
		*text = strings.Clone(*text)
	}
	for _, values := range r.Header {
		for i, value := range values {
			values[i] = strings.Clone(value)
		}
	}
}

// responseWriter stores what net/http middleware writes. It has no reference to the Fiber context, which it may outlive.
type responseWriter struct{ adapter.Response }

func newResponseWriter(c fiber.Ctx) *responseWriter {
	return &responseWriter{adapter.Response{Headers: getHeaders(c)}}
}

// Hijack has no connection to return. Its success tells a duplicate guard that the body bypasses the writer.
func (*responseWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) { return nil, nil, nil }

// copyTo applies the headers to the response of c, and the status and body if they have been written.
func (w *responseWriter) copyTo(c fiber.Ctx) {
	response, current := c.Response(), getHeaders(c)
	for name, values := range current {
		if !slices.Equal(values, w.Headers[name]) {
			response.Header.Del(name)
		}
	}
	for name, values := range w.Headers {
		if !slices.Equal(values, current[name]) {
			for _, value := range values {
				response.Header.Add(name, value)
			}
		}
	}
	if w.Status != 0 {
		response.SetStatusCode(w.Status)
		response.SetBody(w.Body)
	}
}

// getHeaders copies the response headers of c, except Content-Length, which fasthttp computes.
func getHeaders(c fiber.Ctx) http.Header {
	headers := http.Header{}
	for name, value := range c.Response().Header.All() {
		headers[string(name)] = append(headers[string(name)], string(value))
	}
	delete(headers, fiber.HeaderContentLength)
	return headers
}

func isStreamed(c fiber.Ctx) bool { return c.Response().IsBodyStream() || c.RequestCtx().Hijacked() }

// runAfterResponse runs callback when a streamed response has ended, and at once for any other.
func runAfterResponse(c fiber.Ctx, callback func()) {
	if !isStreamed(c) {
		callback()
		return
	}
	// fasthttp closes the values of a request when it has finished with the request.
	closer := &callbackCloser{callback}
	c.RequestCtx().SetUserValue(closer, closer)
}

type callbackCloser struct{ callback func() }

func (c *callbackCloser) Close() error {
	c.callback()
	return nil
}
