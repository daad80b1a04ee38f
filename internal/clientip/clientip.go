// Package clientip finds the address that a request came from, trusting only configured proxies.
package clientip

import (
	"cmp"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// Resolver knows the trusted proxies. The zero value trusts none.
type Resolver struct {
	// Header is where the proxies write the client's address, in canonical case. Empty means X-Forwarded-For.
	// Only one is ever read, since a proxy passes the others on as the client wrote them.
	Header string

	networks    []netip.Prefix
	unixSockets bool
}

// Trust adds proxies: addresses, CIDR ranges or the word "unix", with commas or white space between them.
func (p *Resolver) Trust(list string) error {
	for _, text := range strings.Fields(strings.ReplaceAll(list, ",", " ")) {
		if strings.EqualFold(text, "unix") {
			p.unixSockets = true
			continue
		}
		network, err := netip.ParsePrefix(text)
		if addr, addrErr := netip.ParseAddr(text); addrErr == nil {
			network, err = addr.Prefix(addr.BitLen())
		}
		if err != nil {
			return fmt.Errorf("the proxy %q is not an IP address, a CIDR range or \"unix\"", text)
		}
		if network.Addr().Is4In6() && network.Bits() >= 96 {
			network = netip.PrefixFrom(network.Addr().Unmap(), network.Bits()-96)
		}
		if network.Bits() == 0 {
			return fmt.Errorf("the proxy range %q holds every client, and so lets each choose its address", text)
		}
		p.networks = append(p.networks, network)
	}
	return nil
}

// TrustsAny reports whether there is a trusted proxy.
func (p *Resolver) TrustsAny() bool { return p.unixSockets || len(p.networks) > 0 }

// IsTrustedPeer reports whether the connection of r comes from a trusted proxy.
func (p *Resolver) IsTrustedPeer(r *http.Request) bool {
	return p.isTrustedAddress(parseNode(r.RemoteAddr)) || p.isTrustedSocket(r.RemoteAddr)
}

func (p *Resolver) isTrustedSocket(remoteAddr string) bool {
	return p.unixSockets && (remoteAddr == "" || remoteAddr[0] == '@' || remoteAddr[0] == '/')
}

// ResolveClient returns the nearest hop that is not a trusted proxy. Entries before that hop are written by
// the client, and are never read. The address is invalid for a Unix socket that names no client.
//
// ignoredHeader names a forwarding header that suggests a configuration error: no proxy is trusted, or a
// trusted one did not write a valid address to Header.
func (p *Resolver) ResolveClient(r *http.Request) (client netip.Addr, ignoredHeader string) {
	client = parseNode(r.RemoteAddr)
	if !p.TrustsAny() {
		return client, findForwardingHeader(r.Header)
	}
	if !p.isTrustedAddress(client) && !p.isTrustedSocket(r.RemoteAddr) {
		return client, ""
	}
	header := cmp.Or(p.Header, "X-Forwarded-For")
	lines := r.Header[header]
	if lines == nil {
		return client, findForwardingHeader(r.Header)
	}
	for _, line := range slices.Backward(lines) {
		for line != "" {
			var entry string
			if line, entry = cutLastEntry(line, ','); entry == "" {
				continue
			}
			if header == "Forwarded" {
				entry = findForParameter(entry)
			} else if portIndex := strings.LastIndexByte(entry, ':'); header == cloudFrontHeader && portIndex >= 0 {
				entry = entry[:portIndex]
			}
			hop := parseNode(entry)
			if !hop.IsValid() {
				return client, header
			}
			if client = hop; !p.isTrustedAddress(client) {
				return client, ""
			}
		}
	}
	return client, ""
}

func (p *Resolver) isTrustedAddress(addr netip.Addr) bool {
	return slices.ContainsFunc(p.networks, func(network netip.Prefix) bool { return network.Contains(addr) })
}

// cloudFrontHeader always ends with a port, also after an IPv6 address without brackets. In a compressed
// address only the header's name tells a port from a last group.
const cloudFrontHeader = "Cloudfront-Viewer-Address"

var forwardingHeaders = [...]string{"X-Forwarded-For", "Forwarded", "X-Real-Ip", "Cf-Connecting-Ip", "True-Client-Ip", cloudFrontHeader}

// IsForwardingHeader reports whether proxies write a client's address to the header with this canonical name.
func IsForwardingHeader(name string) bool { return slices.Contains(forwardingHeaders[:], name) }

func findForwardingHeader(header http.Header) string {
	for _, name := range forwardingHeaders {
		if header[name] != nil {
			return name
		}
	}
	return ""
}

// A translator in front of an IPv6-only service puts every IPv4 client in this range (RFC 6052).
var translatedIPv4 = netip.MustParsePrefix("64:ff9b::/96")

// FormatSubject names a client: by its IPv4 address, or by its IPv6 network, any address of which it can use.
func FormatSubject(addr netip.Addr, ipv6Bits int) string {
	switch {
	case !addr.IsValid():
		return "unknown"
	case addr.Is4():
		return addr.String()
	case translatedIPv4.Contains(addr):
		return netip.AddrFrom4([4]byte(addr.AsSlice()[12:])).String()
	}
	return netip.PrefixFrom(addr, ipv6Bits).Masked().String()
}

// parseNode reads an address that may have brackets, a zone or a port. A port may be any text (RFC 7239).
func parseNode(node string) netip.Addr {
	if bracketed, ok := strings.CutPrefix(node, "["); ok {
		node, _, _ = strings.Cut(bracketed, "]")
	} else if strings.Count(node, ":") == 1 {
		node, _, _ = strings.Cut(node, ":")
	}
	addr, err := netip.ParseAddr(node)
	if portIndex := strings.LastIndexByte(node, ':'); err != nil && portIndex >= 0 {
		if _, err := strconv.ParseUint(node[portIndex+1:], 10, 16); err == nil { // IPv6 and a port, without brackets
			addr, _ = netip.ParseAddr(node[:portIndex]) // on an error it is invalid, which callers check
		}
	}
	return addr.Unmap().WithZone("")
}

// findForParameter returns the client in one element of a Forwarded header.
func findForParameter(element string) string {
	for element != "" {
		var pair string
		element, pair = cutLastEntry(element, ';')
		if name, value, _ := strings.Cut(pair, "="); strings.EqualFold(name, "for") {
			return strings.Trim(value, `"`)
		}
	}
	return ""
}

// cutLastEntry splits at the last separator outside quotes. It reads from the right, so that a quote which the
// client left open cannot swallow what a proxy appended.
func cutLastEntry(list string, separator byte) (rest, last string) {
	quoted := false
	for i := len(list) - 1; i >= 0; i-- {
		switch {
		case list[i] == '"' && (!quoted || i == 0 || list[i-1] != '\\'):
			quoted = !quoted
		case list[i] == separator && !quoted:
			return list[:i], strings.TrimSpace(list[i+1:])
		}
	}
	return "", strings.TrimSpace(list)
}
