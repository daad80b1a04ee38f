package lock

import (
	"os"
	"testing"
)

func FuzzIdentity(f *testing.F) {
	for _, seed := range []string{"", "nightly export", "7@web-1 label", "-7@web", "ada@example.org", " \x00@"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if _, pid, label := parseIdentity(formatIdentity(text)); pid != os.Getpid() || label != text {
			t.Fatalf("the label %q reads back as %q of process %d", text, label, pid)
		}
		if host, pid, label := parseIdentity(text); pid < 0 || pid == 0 && (host != "" || label != text) {
			t.Fatalf("%q reads as %q, %d, %q", text, host, pid, label)
		}
	})
}
