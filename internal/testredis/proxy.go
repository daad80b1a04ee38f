package testredis

import (
	"bytes"
	"net"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/loader"
)

// Proxy stands between a client and a server, and injects one fault at an exact point.
type Proxy struct {
	Addr string

	t                T
	mu               sync.Mutex
	resumed          *sync.Cond
	frozen           bool
	dropReplyPattern []byte
	open             map[net.Conn]bool
}

// StartProxy starts a proxy to s that ends with the test.
func (s *Server) StartProxy() *Proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(s.t, err)
	p := &Proxy{Addr: listener.Addr().String(), t: s.t, open: map[net.Conn]bool{}}
	p.resumed = sync.NewCond(&p.mu)
	s.t.Cleanup(func() {
		_ = listener.Close()
		p.Disconnect()
		p.Thaw()
	})
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go p.serve(client, s.Addr)
		}
	}()
	return p
}

// Options returns how the code under test should connect.
func (p *Proxy) Options() *redis.Options { return newPlainOptions(p.Addr) }

// Client returns a new Sluice client that goes through the proxy.
func (p *Proxy) Client(options ...loader.Option) *loader.Client {
	return Wrap(p.t, redis.NewClient(p.Options()), options...)
}

// LoseReply lets the next request that contains text run, then closes its connection in place of the reply.
func (p *Proxy) LoseReply(text string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dropReplyPattern = []byte(text)
}

// Freeze holds back all bytes in both directions, until Thaw lets them go on.
func (p *Proxy) Freeze() { p.setFrozen(true) }

// Thaw undoes Freeze.
func (p *Proxy) Thaw() { p.setFrozen(false) }

func (p *Proxy) setFrozen(frozen bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.frozen = frozen
	p.resumed.Broadcast()
}

// Disconnect closes every open connection, and drops what Freeze held back.
func (p *Proxy) Disconnect() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for conn := range p.open {
		_ = conn.Close()
	}
	clear(p.open)
}

func (p *Proxy) serve(client net.Conn, addr string) {
	server, err := net.Dial("tcp", addr)
	if err != nil {
		_ = client.Close()
		return
	}
	p.mu.Lock()
	p.open[client], p.open[server] = true, true
	p.mu.Unlock()

	isReplyDropped := false
	go p.copyBytes(server, client, func([]byte) bool { return !isReplyDropped })
	p.copyBytes(client, server, func(request []byte) bool {
		if p.dropReplyPattern != nil && bytes.Contains(request, p.dropReplyPattern) {
			isReplyDropped, p.dropReplyPattern = true, nil
		}
		return true
	})
}

// copyBytes copies until shouldForward, which runs under the mutex, returns false.
func (p *Proxy) copyBytes(from, to net.Conn, shouldForward func([]byte) bool) {
	defer from.Close()
	defer to.Close()
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		p.mu.Lock()
		for p.frozen {
			p.resumed.Wait()
		}
		isForwarded := shouldForward(buffer[:n])
		p.mu.Unlock()
		if !isForwarded {
			return
		}
		if _, err := to.Write(buffer[:n]); err != nil {
			return
		}
	}
}
