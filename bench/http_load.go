package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
)

const (
	httpConnections   = 256
	requestsPerVolley = 10_000
	clientAddresses   = 100_000
	replyBody         = "ok"
	loadVariable      = "SLUICE_BENCH_HTTP_LOAD"
)

// A loadProcess is this program again, as the HTTP client. The client costs about as much as the service,
// so inside this process its noise would hide what a middleware adds.
type loadProcess struct {
	orders  io.Writer
	reports *bufio.Scanner
}

func (s *session) startLoad() *loadProcess {
	self, err := os.Executable()
	s.must(err)
	process := exec.Command(self)
	process.Env, process.Stderr = append(os.Environ(), loadVariable+"=1", "GOMAXPROCS=1"), os.Stderr
	orders, err := process.StdinPipe()
	s.must(err)
	reports, err := process.StdoutPipe()
	s.must(err)
	s.must(process.Start())
	s.Cleanup(func() {
		_ = orders.Close()
		_ = process.Wait()
	})
	return &loadProcess{orders, bufio.NewScanner(reports)}
}

// volley returns once the service at address has answered requestsPerVolley requests, all with status 200.
func (p *loadProcess) volley(address string) error {
	if _, err := fmt.Fprintln(p.orders, address); err != nil || !p.reports.Scan() {
		return errors.New("the load process has ended")
	}
	return nil
}

func beLoadProcessIfAsked() {
	if os.Getenv(loadVariable) == "" {
		return
	}
	connections := map[string][]net.Conn{}
	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); {
		address := orders.Text()
		for len(connections[address]) < httpConnections {
			conn, err := net.Dial("tcp", address)
			if err != nil {
				log.Fatal(err)
			}
			connections[address] = append(connections[address], conn)
		}
		var sent atomic.Int64
		var clients sync.WaitGroup
		for _, conn := range connections[address] {
			clients.Go(func() {
				for buffer := make([]byte, 1024); sent.Add(1) <= requestsPerVolley; {
					if err := exchange(conn, buffer); err != nil {
						log.Fatal(err)
					}
				}
			})
		}
		clients.Wait()
		fmt.Println("done")
	}
	os.Exit(0)
}

// exchange speaks just enough HTTP, to leave the cores to the service and Redis.
func exchange(conn net.Conn, buffer []byte) error {
	request := fmt.Appendf(buffer[:0], "GET / HTTP/1.1\r\nHost: bench\r\nX-Forwarded-For: %s\r\n\r\n", clientAddress(rand.N(clientAddresses)))
	if _, err := conn.Write(request); err != nil {
		return err
	}
	for filled := 0; !bytes.HasSuffix(buffer[:filled], []byte("\r\n\r\n"+replyBody)); {
		n, err := io.ReadAtLeast(conn, buffer[filled:], 1)
		if err != nil {
			return err
		}
		if filled += n; !bytes.HasPrefix(buffer, []byte("HTTP/1.1 200")) {
			return fmt.Errorf("the service answered %q", buffer[:filled])
		}
	}
	return nil
}

func clientAddress(i int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, byte(i >> 16), byte(i >> 8), byte(i)})
}
