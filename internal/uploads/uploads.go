// Package uploads cleans up after middleware that gives a handler a copy of the request.
package uploads

import "net/http"

// Remove deletes the temporary files of a form that was parsed on the copy. The server removes only those of the
// request that it made itself.
func Remove(copied, original *http.Request) {
	if copied.MultipartForm != nil && copied.MultipartForm != original.MultipartForm {
		_ = copied.MultipartForm.RemoveAll() // the server ignores this error too
	}
}
