import { once } from 'node:events';
import { connect } from 'node:net';

/** One keep-alive HTTP connection that parses no more than the benchmark checks. */
export class Connection {
  private answer;
  private missingBytes = 0;
  private waiting;

  private constructor(private readonly socket) {
    socket.on('data', (bytes) => this.receive(bytes));
    socket.on('error', (error) => this.waiting?.reject(error));
    socket.on('end', () => this.waiting?.reject(new Error('The app closed the connection')));
  }

  static async open(port) {
    const socket = connect({ port, host: '127.0.0.1', noDelay: true });
    await once(socket, 'connect');
    return new Connection(socket);
  }

  /** Resolves to the status, whether it is a replay, the body's size, and its first characters. */
  post(path, key, body) {
    this.socket.cork();
    this.socket.write(
      `POST ${path} HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\n` +
        `Content-Length: ${body.length}\r\nIdempotency-Key: ${key}\r\n\r\n`,
    );
    this.socket.write(body);
    this.socket.uncork();
    return new Promise((resolve, reject) => (this.waiting = { resolve, reject }));
  }

  close() {
    this.socket.destroy();
  }

  private receive(bytes) {
    if (this.missingBytes === 0) this.readHead(bytes);
    this.missingBytes -= bytes.length;
    if (this.missingBytes === 0) this.waiting.resolve(this.answer);
  }

  // Node writes a head in one piece, and loopback delivers it so.
  private readHead(bytes) {
    const bodyStart = bytes.indexOf('\r\n\r\n') + 4;
    const head = bytes.latin1Slice(0, bodyStart);
    const size = Number(/\ncontent-length: (\d+)/i.exec(head)[1]);
    this.missingBytes = bodyStart + size;
    this.answer = {
      status: Number(head.slice(9, 12)),
      replayed: /\nidempotent-replayed: true/i.test(head),
      size,
      text: bytes.toString('latin1', bodyStart, bodyStart + 200),
    };
  }
}
