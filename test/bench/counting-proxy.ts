import { once } from 'node:events';
import { connect, createServer } from 'node:net';

/** A loopback proxy that counts round trips, and for Postgres the transactions that commit. */
export async function startCountingProxy(serverUrl) {
  const { protocol, hostname: host, port } = new URL(serverUrl);
  const counts = { roundTrips: 0, commits: 0 };
  const proxy = createServer({ noDelay: true }, (client) => {
    const server = connect({ host, port: Number(port), noDelay: true });
    let isServersTurn = false;
    client.on('data', () => {
      if (!isServersTurn) counts.roundTrips++;
      isServersTurn = true;
    });
    server.on('data', () => (isServersTurn = false));
    if (protocol === 'postgres:') server.on('data', commitCounter(counts));
    client.on('error', () => server.destroy()).pipe(server);
    server.on('error', () => client.destroy()).pipe(client);
  });
  await once(proxy.listen(0, '127.0.0.1').unref(), 'listening');
  return { counts, port: proxy.address().port, close: () => proxy.close() };
}

/** Ready and idle after any command but ROLLBACK is a commit, be it an implicit or read-only one. */
function commitCounter(counts) {
  let unread = Buffer.alloc(0);
  let lastCommand;
  return (bytes) => {
    unread = Buffer.concat([unread, bytes]);
    while (unread.length >= 5 && unread.length > unread.readUInt32BE(1)) {
      const end = 1 + unread.readUInt32BE(1);
      const [type, content] = [unread.latin1Slice(0, 1), unread.latin1Slice(5, end)];
      if (type === 'C') lastCommand = content;
      if (type === 'Z' && content === 'I' && lastCommand !== 'ROLLBACK\0') counts.commits++;
      unread = unread.subarray(end);
    }
  };
}
