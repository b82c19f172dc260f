export default async function stopServers() {
  for (const server of globalThis.testServers) await server.stop();
}
