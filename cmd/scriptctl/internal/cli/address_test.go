package cli

import (
	"fmt"
	"strings"
	"testing"
)

// FuzzParseAddress only parses, and opens no connection.
func FuzzParseAddress(f *testing.F) {
	for _, seed := range []string{"h:1", "[::1]:2,b/0", "h/m/1?sentinel_password=x", "/tmp/s?db=1", "a?addr=b:1#"} {
		f.Add("redis+sentinel", seed)
		f.Add("valkeys", seed)
	}
	f.Fuzz(func(t *testing.T, scheme, rest string) {
		const secret = "Xq7hunter2"
		if strings.Contains(scheme+rest, secret) || strings.Contains(scheme, "://") {
			return
		}
		server, err := parseAddress(scheme + "://u:" + secret + "@" + rest)
		if shown := fmt.Sprint(server, err); strings.Contains(shown, secret) {
			t.Errorf("the password is in %q", shown)
		}
	})
}
