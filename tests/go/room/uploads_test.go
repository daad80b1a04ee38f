package room

import (
	"net/http"
	"os"
	"testing"

	"github.com/sluice/sluice/sluicetest"
	"github.com/sluice/sluice/waitroom"
)

// Not parallel: it moves the process's temporary directory.
func TestAnAdmittedRequestLeavesNoUploadOnDisk(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	gate := must(waitroom.Middleware(newRoom(sluicetest.New(t).Client, singleSlot), waitroom.Options{Secrets: [][]byte{secret}}))
	during := 0
	s := &site{t: t, handler: gate(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_ = r.ParseMultipartForm(1)
		during = len(must(os.ReadDir(dir)))
	}))}
	ada := s.newBrowser()
	ada.header.Set("Content-Type", "multipart/form-data; boundary=b")
	ada.send(http.MethodPost, "/", "--b\r\nContent-Disposition: form-data; name=f; filename=f\r\n\r\nphoto\r\n--b--")
	if after := len(must(os.ReadDir(dir))); during != 1 || after != 0 {
		t.Errorf("%d files during the request, and %d after it", during, after)
	}
}
