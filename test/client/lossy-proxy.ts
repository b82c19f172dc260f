import { once } from 'node:events';
import { createServer, request } from 'node:http';

/** What the proxy does with the server's answer, once it has the whole of it. */
export const FAULTS = {
  lose: (response) => response.destroy(),
  hang: () => {},
  cut(response, answer, bytes) {
    response.writeHead(answer.statusCode, answer.headers);
    response.write(bytes.subarray(0, 3), () => response.destroy());
  },
  stall(response, answer, bytes) {
    response.writeHead(answer.statusCode, answer.headers).write(bytes.subarray(0, 3));
  },
};

/** Answers in the server's place, as a gateway or a guard would. */
export const answerWith = (status, headers?, body?) => (response) =>
  response.writeHead(status, headers).end(body);

const pass = (response, answer, bytes) =>
  response.writeHead(answer.statusCode, answer.headers).end(bytes);

/**
 * A loopback proxy for the enclosing `describe`, in front of the app `t`. It signs every request in
 * as one client, records it in `tries`, and applies the next of `faults` to its answer.
 */
export function useLossyProxy(t) {
  const proxy = {
    url: '',
    port: 0,
    faults: [],
    tries: [],
    cutAll: () => server.closeAllConnections(),
  };
  const server = createServer(async (incoming, response) => {
    const fault = proxy.faults.shift() ?? pass;
    const { method, headers } = incoming;
    const seen = { headers, key: headers['idempotency-key'], at: performance.now() };
    proxy.tries.push(seen);
    seen.body = Buffer.concat(await incoming.toArray());
    const options = { method, headers: { ...headers, 'x-client': 'alice' }, agent: false };
    const [answer] = await once(request(t.url + incoming.url, options).end(seen.body), 'response');
    seen.status = answer.statusCode;
    fault(response, answer, Buffer.concat(await answer.toArray()));
  });
  beforeAll(async () => {
    await once(server.listen(0, '127.0.0.1'), 'listening');
    proxy.port = server.address().port;
    proxy.url = `http://127.0.0.1:${proxy.port}`;
  });
  beforeEach(() => void (proxy.faults.length = proxy.tries.length = 0));
  afterAll(() => void server.close().closeAllConnections());
  return proxy;
}
