import { AppModule } from './app.module.js';
import { Config, requireDatabaseUrl } from './config.js';
import { onStopSignal, serve } from './serve.js';

try {
  if (process.env.DATABASE_URL) {
    const config = new Config(requireDatabaseUrl());
    const app = await serve(AppModule.forRoot(config), config);
    onStopSignal(() => app.close());
    console.log(`Payments API: ${await app.getUrl()}/docs`);
    console.log('For an API key, run: npm run merchant:create -- "Shop name"');
    if (!config.encryptionKeys) {
      console.warn('Answers are stored in the clear. To seal them, set ENCRYPTION_KEYS.');
    }
  } else {
    // Imported only here, so that a deployment never loads the demo credentials.
    const { serveOnPrivateDatabase } = await import('./private-database.js');
    await serveOnPrivateDatabase();
  }
} catch (error) {
  console.error(error instanceof Error && error.message ? error.message : error);
  process.exit(1);
}
