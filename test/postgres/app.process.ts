// An app for tests to race, kill and shut down. `stop` says where its handler stops, or for how many ms.
import { startApp } from '../support/app.js';
import { scripted } from '../support/scripted.controller.js';
import { sleep } from '../support/waiting.js';

const { database, route, stop } = JSON.parse(process.argv[2]);
const { script, controller } = scripted(route);
script.handler = async ({ charges, dataSource }) => {
  const charge = await charges.save({});
  process.send('written');
  if (stop === 'in mid-statement') await dataSource.query('SELECT pg_sleep(600)');
  await sleep(typeof stop === 'number' ? stop : 0);
  return charge;
};
const { app, url } = await startApp({ database, controllers: [controller] });
app.enableShutdownHooks();
process.on('disconnect', () => process.exit());
process.send(url);
