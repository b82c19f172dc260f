import { ApiProperty, ApiPropertyOptional } from '@nestjs/swagger';
import { IsOptional, IsString, IsUUID } from 'class-validator';

/** Unknown fields are allowed: the processor may add some at any time. */
export class ProcessorEvent {
  @ApiProperty({ description: 'The same on every redelivery', example: 'evt_1' })
  @IsString()
  id!: string;

  @ApiProperty({
    description: 'Other types are acknowledged and ignored',
    example: 'charge.settled',
  })
  @IsString()
  type!: string;

  @ApiProperty({ format: 'uuid' })
  @IsUUID()
  chargeId!: string;

  @ApiPropertyOptional({ format: 'uuid', description: 'Our id, as it was sent with the charge' })
  @IsOptional()
  @IsUUID()
  paymentId?: string;
}
