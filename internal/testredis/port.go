package testredis

import (
	"math/rand/v2"
	"net"
)

// reservePort returns a port that no other test gets until this one ends, in any process. Otherwise the clients of
// a server that was killed could reach another test's. Holding the UDP port of that number is the reservation.
func reservePort(t T) (port int) {
	var err error
	for range 100 {
		// The next port is for TLS, and a cluster adds 10,000 for its bus. All stay below the outgoing ports.
		port = 10000 + 2*rand.N(5000)
		var reservation *net.UDPConn
		if reservation, err = net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port}); err == nil {
			t.Cleanup(func() { _ = reservation.Close() })
			break
		}
	}
	requireNoError(t, err)
	return port
}
