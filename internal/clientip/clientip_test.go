package clientip

import (
	"net/http"
	"net/netip"
	"strings"
	"testing"
)

const proxy = "10.0.0.1:443"

func resolveSubject(t *testing.T, peer, header string, lines ...string) string {
	t.Helper()
	resolver := Resolver{Header: header}
	if err := resolver.Trust(" 10.0.0.0/8,fd00::/8\r\n::ffff:172.16.0.0/108, ::ffff:192.168.1.1  UNIX,"); err != nil {
		t.Fatal(err)
	}
	client, _ := resolver.ResolveClient(&http.Request{RemoteAddr: peer, Header: http.Header{header: lines}})
	return FormatSubject(client, 64)
}

func TestResolveClient(t *testing.T) {
	const xff, forwarded = "X-Forwarded-For", "Forwarded"
	for _, c := range []struct{ peer, header, lines, expected string }{
		{"1.2.3.4:80", xff, "6.6.6.6", "1.2.3.4"},
		{"1.2.3.4", xff, "", "1.2.3.4"},
		{"[fe80::1%eth0]:80", xff, "", "fe80::/64"},
		{"[64:ff9b::102:304]:80", xff, "", "1.2.3.4"},
		{"pipe", xff, "6.6.6.6", "unknown"},
		{"@", xff, "1.2.3.4", "1.2.3.4"},
		{"@", xff, "", "unknown"},
		{"[::ffff:10.0.0.1]:80", xff, "1.2.3.4", "1.2.3.4"},
		{proxy, xff, "", "10.0.0.1"},
		{proxy, xff, "6.6.6.6,1.2.3.4 ,\t172.16.0.9,,192.168.1.1, fd00::1", "1.2.3.4"},
		{proxy, xff, "6.6.6.6\n1.2.3.4\n10.0.0.2", "1.2.3.4"},
		{proxy, xff, "10.0.0.3, 10.0.0.2", "10.0.0.3"},
		{proxy, xff, "6.6.6.6, unknown, 10.0.0.2", "10.0.0.2"},
		{proxy, xff, "1.2.3.4:5678", "1.2.3.4"},
		{proxy, xff, "::FFFF:1.2.3.4", "1.2.3.4"},
		{proxy, xff, "2001:DB8::1:2", "2001:db8::/64"},
		{proxy, xff, "[2001:db8::1]:5678", "2001:db8::/64"},
		{proxy, xff, "2001:db8:0:1:2:3:4:5:46532", "2001:db8:0:1::/64"},
		{proxy, xff, "2001:db8:0:1::5:46532", "2001:db8:0:1::/64"},
		{proxy, xff, "2001:db8:0:1:2:3:4:5:99999", "10.0.0.1"},
		{proxy, cloudFrontHeader, "2001:db8:0:1:2:3:4:5:46532", "2001:db8:0:1::/64"},
		{proxy, cloudFrontHeader, "2001:db8::2:3:4:5:8080", "2001:db8::/64"},
		{proxy, cloudFrontHeader, "1.2.3.4:46532", "1.2.3.4"},
		{proxy, forwarded, `for=6.6.6.6, proto=https; For=1.2.3.4;by=10.0.0.1, for="10.0.0.2:_port"`, "1.2.3.4"},
		{proxy, forwarded, `for="[2001:db8::1]:4711"`, "2001:db8::/64"},
		{proxy, forwarded, `for=6.6.6.6, for=_hidden`, "10.0.0.1"},
		{proxy, forwarded, `for=6.6.6.6, proto=https`, "10.0.0.1"},
		{proxy, forwarded, `for=1.2.3.4;host="a,for=6.6.6.6;b=\";for=6.6.6.6;\\"`, "1.2.3.4"},
	} {
		if actual := resolveSubject(t, c.peer, c.header, strings.Split(c.lines, "\n")...); actual != c.expected {
			t.Errorf("from %s with %s: %q the client is %s, expected %s", c.peer, c.header, c.lines, actual, c.expected)
		}
	}
}

func TestTrustNamesTheInvalidProxy(t *testing.T) {
	for _, text := range []string{"proxy.example", "10.0.0.0/33", "10.0.0", "10.0.0.1:80", "0.0.0.0/0", "::/0", "::ffff:0.0.0.0/96"} {
		if err := new(Resolver).Trust("127.0.0.1, " + text); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("%s: %v", text, err)
		}
	}
}

// Whatever a client sends, the entry that the proxy appends decides.
func FuzzClientCannotChooseItsAddress(f *testing.F) {
	for _, seed := range []string{"", "6.6.6.6", `for="6.6.6.6`, `"\`, "10.0.0.9,", `for=[::1];a="\"`, "[", "%"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, sent string) {
		for header, appended := range map[string]string{"X-Forwarded-For": "1.2.3.4", "Forwarded": `for="1.2.3.4:5";proto=https`} {
			for _, lines := range [][]string{{sent + ", " + appended}, {sent, appended}} {
				if actual := resolveSubject(t, proxy, header, lines...); actual != "1.2.3.4" {
					t.Errorf("%s: %q gives %s", header, lines, actual)
				}
			}
			subject := resolveSubject(t, proxy, header, sent)
			if _, err := netip.ParseAddr(strings.TrimSuffix(subject, "/64")); err != nil {
				t.Errorf("%s: %q gives %q, which is no address", header, sent, subject)
			}
		}
	})
}
