// Package fasthttpadaptor stands in for the package of that name in fasthttp, whose writer the middleware
// recognizes by its type name.
package fasthttpadaptor

import "net/http"

// Writer is the writer that Fiber's adaptor passes to net/http middleware.
type Writer struct{ http.ResponseWriter }
