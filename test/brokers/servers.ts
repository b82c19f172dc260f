import { once } from 'node:events';
import { rm, writeFile } from 'node:fs/promises';
import { connect as connectTcp } from 'node:net';
import { delimiter, join } from 'node:path';
import { connect as connectNats } from '@nats-io/transport-node';
import { connect as connectAmqp } from 'amqplib';
import { Kafka, logLevel } from 'kafkajs';
import { freePort, ServerProcess, temporaryFolder } from '../../libs/local-postgres/src/index.js';

// Debian's rabbitmq-server on PATH is a wrapper that switches user, so the real script comes first.
// RABBITMQ_BIN names the folders of another RabbitMQ and its Erlang, in the form of PATH.
const { RABBITMQ_BIN = '/usr/lib/rabbitmq/bin' } = process.env;
const PATH = [RABBITMQ_BIN, process.env.PATH, '/usr/sbin'].join(delimiter);

function stopper(folder, ...servers) {
  return async () => {
    for (const server of servers) await server.abort();
    await rm(folder, { recursive: true });
  };
}

/** A private RabbitMQ, with an Erlang port mapper of its own. */
export async function startRabbitMq() {
  const folder = await temporaryFolder();
  const [port, erlangPort, mapperPort] = [await freePort(), await freePort(), await freePort()];
  await writeFile(join(folder, 'rabbitmq.conf'), `listeners.tcp.1 = 127.0.0.1:${port}\n`);
  const env = {
    PATH,
    HOME: folder,
    ERL_EPMD_ADDRESS: '127.0.0.1',
    ERL_EPMD_PORT: String(mapperPort),
    RABBITMQ_NODENAME: `test${port}@localhost`,
    RABBITMQ_DIST_PORT: String(erlangPort),
    RABBITMQ_CONF_ENV_FILE: join(folder, 'none'),
    RABBITMQ_CONFIG_FILE: join(folder, 'rabbitmq.conf'),
    RABBITMQ_ADVANCED_CONFIG_FILE: join(folder, 'advanced.config'),
    RABBITMQ_ENABLED_PLUGINS_FILE: join(folder, 'plugins'),
    RABBITMQ_MNESIA_BASE: join(folder, 'data'),
    RABBITMQ_LOG_BASE: join(folder, 'log'),
    RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: '-noinput -kernel inet_dist_use_interface {127,0,0,1}',
    // Makes the script become the server, so that a signal reaches it.
    RABBITMQ_ALLOW_INPUT: '1',
  };
  const mapper = await new ServerProcess('epmd', [], { env }).ready(async () => {
    const socket = connectTcp(mapperPort, '127.0.0.1');
    await once(socket, 'connect');
    socket.destroy();
  });
  const url = `amqp://127.0.0.1:${port}`;
  const server = await new ServerProcess('rabbitmq-server', [], { env, cwd: folder }).ready(
    async () => (await connectAmqp(url)).close(),
  );
  return { url, stop: stopper(folder, server, mapper) };
}

/** A private NATS server, with JetStream. */
export async function startNats() {
  const [folder, port] = [await temporaryFolder(), await freePort()];
  const servers = [`127.0.0.1:${port}`];
  const args = [
    '--addr',
    '127.0.0.1',
    '--port',
    String(port),
    '--jetstream',
    '--store_dir',
    folder,
  ];
  const server = await new ServerProcess('nats-server', args, { env: { PATH } }).ready(async () =>
    (await connectNats({ servers })).close(),
  );
  return { servers, stop: stopper(folder, server) };
}

/** librdkafka's mock cluster, which speaks Kafka's protocol on loopback for as long as kcat runs. */
export async function startKafkaCluster() {
  // The mock cluster replaces the list of brokers, which kcat demands all the same.
  const args = ['-b', `127.0.0.1:${await freePort()}`, '-X', 'test.mock.num.brokers=1'];
  const server = new ServerProcess('kcat', [...args, '-C', '-t', 'idle']);
  let client;
  await server.ready(async () => {
    const [, broker] = /replaced with (127\.0\.0\.1:\d+)/.exec(server.output);
    client = { brokers: [broker], logLevel: logLevel.NOTHING };
  });
  return { client, kafka: new Kafka(client), stop: () => server.abort() };
}
