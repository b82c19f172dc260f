import { ClientTCP, Transport } from '@nestjs/microservices';
import { lastValueFrom, toArray } from 'rxjs';
import { freePort } from '../../libs/local-postgres/src/index.js';
import { closeConsumers, consumer, startConsumers } from '../support/scripted.consumer.js';

const clients = [];
export const closeTcp = () => (
  clients.splice(0).forEach((client) => client.close()),
  closeConsumers()
);

export const key = (context) => context.switchToRpc().getData().id;
export const replying = (config) =>
  consumer({ replies: true, ...config, options: { key, ...config?.options } });

export async function startTcp(consumers, config) {
  const options = { host: '127.0.0.1', port: await freePort() };
  const t = await startConsumers({ transport: Transport.TCP, options }, consumers, config);
  const client = new ClientTCP(options);
  clients.push(client);
  const ask = (data, pattern = 'charge') =>
    lastValueFrom(client.send(pattern, data).pipe(toArray())).catch((error) => error);
  return { ...t, client, ask };
}

export const m1 = { id: 'm1' };
